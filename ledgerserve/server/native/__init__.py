"""SGLang's own routes, which compute or describe."""
