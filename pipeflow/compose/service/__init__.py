"""A flow as a service: its calls, their admission, and streamed results."""
