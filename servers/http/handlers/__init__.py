"""The built-in handlers: files and CGI scripts."""
