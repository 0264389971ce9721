"""Named by released pickles."""

from nas_surrogate._internal.legacy import Retired  # MOVED

Session = Retired  # MOVED
