"""Where factors wait, who loads them, and how far ahead."""
