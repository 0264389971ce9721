"""From trial logs to a validated surrogate: screening, search, validation and the report."""
