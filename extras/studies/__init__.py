"""The experiments behind the manual's figures. A study is a sweep with a name."""
