"""A kernel for a C++ program: an object with its launcher, and a header that checks and makes a call."""
