"""Redis connections, Celery's message protocol, and the messages that wake workers."""
