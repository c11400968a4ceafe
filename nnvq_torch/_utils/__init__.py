"""What any torch library needs: devices, threads, ranks and seeds."""
