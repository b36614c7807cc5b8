"""HTTP servers: the client, and what is particular to each kind of server."""
