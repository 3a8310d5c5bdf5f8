"""What `ledgerserve doctor` looks at. Each module of `checks` has a `check(doctor)` that yields findings."""
