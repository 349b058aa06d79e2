"""Stand-ins for engines and servers, sound or with a planted fault."""
