"""Between text and token ids: tokenizers, chat templates, and what is read out of a reply."""
