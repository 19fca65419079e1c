"""OpenAI's routes over the runtime. docs/server.md describes what clients see."""
