from cutebuild.cli import main

main()
