"""Messages, framing, payloads and TLS, shared by client, agent and rank."""
