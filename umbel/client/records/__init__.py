"""What a site keeps on its own disk: state between rounds, the privacy ledger and the audit log."""
