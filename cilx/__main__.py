from cilx.cli.app import app

app(prog_name="cilx")
