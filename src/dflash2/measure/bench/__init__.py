"""Speed and acceptance beside plain decoding, for our own strategies and for other servers."""
