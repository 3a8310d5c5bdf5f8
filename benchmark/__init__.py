"""Speed and memory measurements of ledgerserve and its peers. Not part of the installed package."""
