"""What kernels, and the models of their cost, assume of every processor's caches."""

#: The bytes of a cache line.
LINE = 64
#: About how many streams through memory a processor fetches ahead in by itself.
FOLLOWED_STREAMS = 20
#: Results this large have left the cache before anything reads them.
UNCACHED_BYTES = 1 << 24
