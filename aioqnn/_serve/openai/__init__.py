"""OpenAI's protocol: text in, text or vectors out. `parsing` knows nothing of HTTP."""
