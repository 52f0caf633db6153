"""Methods that train prompts or adapters on a frozen transformer."""
