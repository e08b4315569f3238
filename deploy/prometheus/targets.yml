# The port of --metrics-listen, or else of --http. The latter needs the token, if there is one.
- targets: ["127.0.0.1:8080"]
