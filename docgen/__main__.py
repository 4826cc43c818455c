from docgen import reference_pages

for path, text in reference_pages().items():
    path.write_text(text, encoding="utf-8")
