"""The APIs, without HTTP. Each has one file, which reads its request body and writes its response."""
