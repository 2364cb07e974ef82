from farfold.cli import app

app(prog_name="farfold")
