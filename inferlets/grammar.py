"""Turn a question into SQL that is sure to parse, with a Lark grammar.

Select a token: Distribution marks as barred what the grammar ruled out.
"""

import inferlet

GRAMMAR = """
start: "SELECT " columns " FROM books" where? order? ";"
columns: "*" | COLUMN (", " COLUMN){0,2}
where: " WHERE " condition ((" AND " | " OR ") condition)?
condition: NUMERIC (" = " | " < " | " > ") /[0-9]{1,4}/
         | TEXTUAL " = '" /[A-Za-z ]{1,20}/ "'"
order: " ORDER BY " COLUMN (" ASC" | " DESC")?
COLUMN: NUMERIC | TEXTUAL
NUMERIC: "year" | "price"
TEXTUAL: "title" | "author"
"""


async def main(
    question: str = "Which titles have a year after 1990?",
    temperature: float = 0.0,
) -> str:
    ctx = inferlet.Context()
    ctx.system("Answer with SQL for the table books(title, author, year, price).")
    ctx.user(question)
    return await ctx.generate(temperature=temperature, grammar=GRAMMAR)
