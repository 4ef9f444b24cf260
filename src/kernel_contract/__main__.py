from kernel_contract.cli.app import app

app(prog_name="kcontract")
