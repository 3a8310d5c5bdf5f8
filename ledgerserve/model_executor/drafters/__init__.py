"""What proposes tokens for speculation. `base` is the contract."""
