"""What the tests share: layouts to try, comparison with NumPy, and launching jobs."""
