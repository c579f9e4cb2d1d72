from damro_jax.cli import main

main()
