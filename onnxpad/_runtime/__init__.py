"""The only importer of any runtime. Models run in a child process, since several can crash."""
