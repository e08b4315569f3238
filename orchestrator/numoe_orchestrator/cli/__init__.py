"""The `numoe` command. Each subcommand is a module with `main(args)`, imported only when it runs."""
