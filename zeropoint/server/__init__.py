"""OpenAI's API over HTTP, for `zeropoint serve`. It needs the `serve` extra."""
