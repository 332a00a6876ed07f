//! A stream-ordered GPU memory pool that gives memory back.
