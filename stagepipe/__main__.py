from stagepipe.cli import main

main()
