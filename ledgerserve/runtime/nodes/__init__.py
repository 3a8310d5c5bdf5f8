"""Several machines: how their nodes meet, agree and pass messages on."""
