"""Block coders: each turns one block of numbers into bytes and back."""
