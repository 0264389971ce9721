"""Trial logs from any source, as one record. The adapters import this, so it loads no pandas."""
