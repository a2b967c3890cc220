from counterview.entrypoints.cli.main import main

main()
