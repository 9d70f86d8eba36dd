"""What kernels, and the models of their cost, assume of every processor's caches."""

#: The bytes of a cache line.
LINE = 64
#: About how many streams through memory a processor fetches ahead in by itself.
FOLLOWED_STREAMS = 20
