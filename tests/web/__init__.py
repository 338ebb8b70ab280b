"""As a package, these tests can share browsers and a server, which stop before any other test runs."""
