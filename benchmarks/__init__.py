"""Speed and quality beside the papers and the peers. Run each as `python -m benchmarks.NAME`."""
