"""Tables and pages, as scans, audits and reports show them."""
