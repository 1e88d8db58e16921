from wscnet_cuda.cli import main

main(prog_name="wscnet-cuda")
