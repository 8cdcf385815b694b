"""An example plugin for datapipe: an indexed reader, a streaming reader and a backend."""
