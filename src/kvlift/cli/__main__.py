from kvlift.cli import main

main()
