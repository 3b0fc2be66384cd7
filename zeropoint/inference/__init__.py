"""From token ids to token ids: prefill, decoding and sampling."""
