"""The descriptions of a kernel's parts. They are pure Python, and each names its device class."""
