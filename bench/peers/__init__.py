"""What a user would write without gpuaurora, one module for each library.

Each module has `bind(function, *inputs)`, which views the inputs as that library's arrays, without a copy, and
returns the call to time.
"""
