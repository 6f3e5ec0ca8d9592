"""Reading a table file of any format into columns of cells, before anything is known of what the cells mean."""
