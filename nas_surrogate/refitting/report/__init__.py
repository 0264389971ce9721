"""What the report of an update is still built from."""  # MOVED: to refitting.reports
