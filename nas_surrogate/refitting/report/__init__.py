"""The refit report: one HTML file that needs no network, script or font."""

from nas_surrogate.refitting.report.document import write_report

__all__ = ["write_report"]
