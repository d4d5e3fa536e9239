"""The server's routes for OpenAI's API: chats, completions, embeddings and transcriptions.

The `parsing` module works on JSON values alone, and knows nothing of HTTP.
"""
