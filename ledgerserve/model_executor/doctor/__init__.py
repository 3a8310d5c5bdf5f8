"""What `ledgerserve doctor` looks at. Each module of `checks` has a `check(clinic)` that yields findings."""
